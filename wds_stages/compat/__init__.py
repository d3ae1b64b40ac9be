"""All that exists so that what earlier releases stored still opens: pickles, states, plans and indexes."""
