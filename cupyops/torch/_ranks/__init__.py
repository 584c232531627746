"""What the functions with `group` send, and in which order. Each is an `OverRanks` operator."""
