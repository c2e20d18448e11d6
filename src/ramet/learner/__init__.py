"""From trees to gradients: credit, batches, the loss and the learner."""
