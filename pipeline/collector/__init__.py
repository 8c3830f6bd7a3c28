"""The collector: issues tickets and puts their answers back in order. No torch here."""
