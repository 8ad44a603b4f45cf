"""Known faults, planted to show that this installation catches them."""
