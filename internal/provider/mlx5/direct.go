package mlx5

import "github.com/verbena-rdma/verbena/uverbs/work"

// On an adapter a post or poll takes a few nanoseconds, so one more call would
// show. Package uverbs therefore calls the functions PostSend, PostRecv and
// Poll for every provider. These methods complete the provider's interfaces.

func (q *QP) PostSend(requests []work.SendWR) (int, error) { return PostSend(q, requests) }
func (q *QP) PostRecv(requests []work.RecvWR) (int, error) { return PostRecv(q, requests) }
func (c *CQ) Poll(into []work.Completion) (int, error)     { return Poll(c, into) }
