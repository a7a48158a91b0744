"""The `Target` protocol, the decoder that most models are, and one family a file."""
