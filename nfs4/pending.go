package nfs4

import (
	"context"
	"errors"

	"github.com/verbena-rdma/verbena/oncrpc"
)

type rdmaConfig struct{}

const defaultRDMAPort = 20049

func (c *Client) dialRDMA(context.Context, string) (oncrpc.Client, error) {
	return nil, errors.ErrUnsupported
}
