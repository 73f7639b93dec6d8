"""Pictures in chats and in tokenised rows."""
