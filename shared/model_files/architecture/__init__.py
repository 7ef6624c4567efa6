"""The terms in which a family describes a model. They name no device, so every service can import them."""
