package rpcrdma

// SetNextXID stands for the four billion calls after which XIDs come round.
func (cl *Client) SetNextXID(xid uint32) {
	cl.endpoint.mu.Lock()
	defer cl.endpoint.mu.Unlock()
	cl.endpoint.queue.SetNextXID(xid)
}
