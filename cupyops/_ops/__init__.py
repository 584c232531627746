"""The public functions, a module for each topic. `declaration` is what value_and_grad and torch read."""
