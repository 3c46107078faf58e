package rpcrdma

// SetNextXID stands for the four billion calls after which XIDs come round.
func (cl *Client) SetNextXID(xid uint32) {
	cl.lines[0].endpoint.mu.Lock()
	defer cl.lines[0].endpoint.mu.Unlock()
	cl.lines[0].endpoint.queue.SetNextXID(xid)
}
