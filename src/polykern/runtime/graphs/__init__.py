"""Command graphs: `capture` records commands, `schedule` fuses and orders them, and `replaying` runs them."""
