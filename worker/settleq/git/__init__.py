"""Git storage: objects, trees, refs and merges. It depends on neither Redis nor the client."""
