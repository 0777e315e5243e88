"""`abreast simulate`: the server's scheduler against modelled devices."""
