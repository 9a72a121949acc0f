"""Operations written for GPUs."""
