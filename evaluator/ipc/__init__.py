"""What the judge and a worker share: messages, memory, and the layout of tensors in it."""
