"""Text generation: LanguageModel, its loop, its tokenizers and its chat templates."""
