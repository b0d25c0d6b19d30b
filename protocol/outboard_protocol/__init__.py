"""What the client and the server must agree on. Both import it, and neither imports the other."""
