"""What generates for the gateway, and the choice among them."""
