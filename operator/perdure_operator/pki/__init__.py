"""The cluster's certificate authorities, and the certificates that they renew."""
