"""What an API does in the background, while no request asks for it."""
