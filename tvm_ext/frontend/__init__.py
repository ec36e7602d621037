"""From other formats to Relax, with our operators in one normal form. No target is known here."""
