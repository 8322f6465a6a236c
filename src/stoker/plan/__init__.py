"""Pure decisions: order, seeds and scheduling. No clock, process or I/O."""
