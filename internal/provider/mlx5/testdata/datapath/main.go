// Command datapath links the provider's data path, to be disassembled.
package main

import "github.com/verbena-rdma/verbena/internal/provider/mlx5"

func main() { println((*mlx5.QP).PostSend, (*mlx5.QP).PostRecv, (*mlx5.CQ).Poll, (*mlx5.SRQ).PostRecv) }
