"""A server with OpenAI's protocol as the candidate. It writes, and the reference scores what it wrote."""
