"""The .qem format: envelope, header, chunk layout and metadata. No Dask, h5py or GPU."""
