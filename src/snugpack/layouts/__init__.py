"""How a pass is put to a stock model. The probe chooses among these."""
