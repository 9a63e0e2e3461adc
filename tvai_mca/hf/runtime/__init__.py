"""One pass of the decoder, and the state that it leaves for the next."""
