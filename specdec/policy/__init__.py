"""From logits to tokens: settings, sampling, and the rule that judges drafts."""
