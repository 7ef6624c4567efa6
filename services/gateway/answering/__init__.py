"""From a back end's steps to text, and on to the client."""
