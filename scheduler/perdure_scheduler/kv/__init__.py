"""What the scheduler needs of etcd, with a real adapter and one for simulation."""
