"""What the scheduler needs of etcd, and the adapter that provides it."""
