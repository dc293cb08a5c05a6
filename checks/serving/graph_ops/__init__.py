"""Lists a model's operations with ggml or torch, stores them, and replays them on devices."""
