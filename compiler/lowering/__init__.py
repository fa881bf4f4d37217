"""From tile plans to instruction lists with addresses and flags."""
