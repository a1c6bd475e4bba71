"""Running the pipeline under Prefect, from a command or a form, on this machine or on Dask."""
