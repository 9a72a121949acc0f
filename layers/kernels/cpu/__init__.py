"""Operations written for XLA's CPU back end."""
