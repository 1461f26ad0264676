"""Higher orders, forward mode and `vmap`: any function that steps make of a guest's pass."""
