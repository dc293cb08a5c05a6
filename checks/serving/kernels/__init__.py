"""The batched layers of a transformer's feed-forward block, in torch and in Triton."""
