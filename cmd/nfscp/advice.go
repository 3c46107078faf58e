package main

import (
	"context"
	"errors"
	"net"
	"os"
	"syscall"

	"github.com/verbena-rdma/verbena/nfs4"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/uverbs"
)

// advice names the cure for a failure to connect.
func (s *settings) advice(err error) string {
	switch {
	case errors.As(err, new(*net.DNSError)):
		return "; check the host's name"
	case errors.Is(err, rdmacm.ErrRefused):
		return `; Linux serves NFS over RDMA after "echo rdma 20049 >/proc/fs/nfsd/portlist", or use --tcp`
	case errors.Is(err, uverbs.ErrNoDevice), errors.Is(err, rdmacm.ErrUnreachable), errors.Is(err, errors.ErrUnsupported) && !errors.As(err, new(nfs4.Status)):
		return "; --tcp works without RDMA"
	case errors.Is(err, context.DeadlineExceeded):
		return "; the server does not answer: check its address and the network"
	case errors.Is(err, syscall.ECONNREFUSED):
		return "; check that an NFS server listens on that port"
	case errors.As(err, new(*net.OpError)) && errors.Is(err, os.ErrPermission) && s.nfs.ReservedPort:
		return "; --reserved-port=false works with exports marked insecure"
	}
	return ""
}
