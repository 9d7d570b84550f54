"""The producer API: the client and `Workspace`, blocking and on asyncio. It needs only Redis."""
