package uverbs

import "github.com/verbena-rdma/verbena/uverbs/work"

// The types that travel through the queues. Package [work] describes their fields.
type (
	// SGE is a run of bytes in a registered region: see [work.SGE] and [MR.SGE].
	SGE = work.SGE
	// SendWR is one request to a send queue: see [work.SendWR].
	SendWR = work.SendWR
	// RecvWR offers buffers for one incoming message: see [work.RecvWR].
	RecvWR = work.RecvWR
	// Bind describes the binding of a memory window: see [work.Bind].
	Bind = work.Bind
	// Destination is the receiver of a datagram: see [AH.Destination].
	Destination = work.Destination
	// Completion reports the end of one request: see [work.Completion].
	Completion = work.Completion
	// Opcode is the kind of a request, or of its completion.
	Opcode = work.Opcode
	// SendFlags modify a SendWR.
	SendFlags = work.SendFlags
	// CompletionFlags tell what came with a received message.
	CompletionFlags = work.CompletionFlags
	// Status is the outcome of a request. Any but Success is an error.
	Status = work.Status
	// Access is a set of rights to memory.
	Access = work.Access
)

// MaxSGELen is the most bytes that one SGE can name.
const MaxSGELen = work.MaxSGELen

// The opcodes, described at [work.Opcode].
const (
	OpSend            = work.OpSend
	OpSendImm         = work.OpSendImm
	OpSendInvalidate  = work.OpSendInvalidate
	OpWrite           = work.OpWrite
	OpWriteImm        = work.OpWriteImm
	OpRead            = work.OpRead
	OpCompareSwap     = work.OpCompareSwap
	OpFetchAdd        = work.OpFetchAdd
	OpBind            = work.OpBind
	OpLocalInvalidate = work.OpLocalInvalidate
	OpRecv            = work.OpRecv
	OpRecvWriteImm    = work.OpRecvWriteImm
)

// The flags of a send request, described at [work.SendFlags].
const (
	Fence     = work.Fence
	Signaled  = work.Signaled
	Solicited = work.Solicited
)

// The flags of a completion, described at [work.CompletionFlags].
const (
	WithGRH        = work.WithGRH
	WithImm        = work.WithImm
	WithInvalidate = work.WithInvalidate
)

// The rights to memory, described at [work.Access].
const (
	LocalWrite   = work.LocalWrite
	RemoteWrite  = work.RemoteWrite
	RemoteRead   = work.RemoteRead
	RemoteAtomic = work.RemoteAtomic
	WindowBind   = work.WindowBind

	RelaxedOrdering = work.RelaxedOrdering
)

// The outcomes of a request. The Error method gives the cause and the cure of each.
const (
	Success                    = work.Success
	StatusLocalLength          = work.StatusLocalLength
	StatusLocalQPOperation     = work.StatusLocalQPOperation
	StatusLocalProtection      = work.StatusLocalProtection
	StatusFlushed              = work.StatusFlushed
	StatusBind                 = work.StatusBind
	StatusBadResponse          = work.StatusBadResponse
	StatusLocalAccess          = work.StatusLocalAccess
	StatusRemoteInvalidRequest = work.StatusRemoteInvalidRequest
	StatusRemoteAccess         = work.StatusRemoteAccess
	StatusRemoteOperation      = work.StatusRemoteOperation
	StatusRetryExceeded        = work.StatusRetryExceeded
	StatusRNRRetryExceeded     = work.StatusRNRRetryExceeded
	StatusRemoteAbort          = work.StatusRemoteAbort
	StatusFatal                = work.StatusFatal
	StatusResponseTimeout      = work.StatusResponseTimeout
	StatusGeneral              = work.StatusGeneral
)
