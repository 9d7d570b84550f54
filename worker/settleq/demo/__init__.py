"""`settleq demo`: scenarios that test each guarantee against real processes."""
