"""Dataset audits for `kcpnet data`: statistics, a contact sheet and data leakage between splits."""
