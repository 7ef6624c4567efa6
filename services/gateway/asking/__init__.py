"""From a request's body to token ids and a job for a back end."""
