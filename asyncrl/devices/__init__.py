"""Where tensors live, and how the gradients of several learners meet."""
