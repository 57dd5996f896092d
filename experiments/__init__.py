"""Small, complete training programs on the jaxckpt runner. Copy one to start your own."""
