"""All access to Redis. No other package imports redis-py or knows RQ's key layout."""
