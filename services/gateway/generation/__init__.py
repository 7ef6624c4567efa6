"""The request that every API dialect becomes, and the events that it yields."""
