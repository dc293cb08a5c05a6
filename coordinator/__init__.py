"""From spec to plan, fan-out, judgement and outputs."""
