"""Tasks that read an input once and generate nothing: embedding, classifying, reranking, filling masks and tagging."""
