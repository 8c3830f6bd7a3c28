"""How processes talk: messages, their encoding, sockets, keys and shared memory."""
