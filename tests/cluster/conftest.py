from tools.cluster.fixtures import cluster, hdfs_folder

__all__ = ["cluster", "hdfs_folder"]
