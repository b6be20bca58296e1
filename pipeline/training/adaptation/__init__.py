"""Source-free domain adaptation with Anatomy-aware Alignment Teacher-Student learning (AATS)."""
