"""Repairs an answer whose objects a check has doubted."""
