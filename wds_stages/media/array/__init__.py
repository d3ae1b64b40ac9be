"""Arrays: tokens, features and latents."""
